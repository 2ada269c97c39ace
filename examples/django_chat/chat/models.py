from django.conf import settings
from django.db import models
from django.utils import timezone

import reasonix


class Order(models.Model):
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="orders")
    item = models.CharField(max_length=100)
    dollars = models.DecimalField(max_digits=8, decimal_places=2)
    refunded = models.BooleanField(default=False)


class Exchange(models.Model):
    """A question, or a decision on a call, and the run that answers it."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="exchanges")
    # The page sends the number that it expects. So a double click or a stale tab starts nothing.
    number = models.PositiveIntegerField()
    created = models.DateTimeField(auto_now_add=True)
    run = models.CharField(max_length=32, blank=True)
    running = models.BooleanField(default=True)
    # What it added to the history, which stays here: a browser that held it could forge a call.
    messages_json = models.TextField()
    # The call that awaits approval.
    call_json = models.TextField(blank=True)
    error = models.CharField(max_length=100, blank=True)
    cost = models.DecimalField(max_digits=14, decimal_places=8, default=0)
    estimated = models.BooleanField(default=False)
    # It belongs to an earlier chat, and only its cost still counts.
    cleared = models.BooleanField(default=False)

    class Meta:
        ordering = ("number",)
        constraints = (models.UniqueConstraint(fields=["user", "number"], name="one_at_a_time"),)

    @property
    def messages(self):
        return reasonix.loads(self.messages_json)

    @property
    def call(self):
        return reasonix.loads(self.call_json) if self.call_json and not self.cleared else None

    @property
    def arguments(self):
        """In a template, `call.arguments.items` would be the model's argument of that name."""
        return self.call.arguments.items()


def spent_this_month(user):
    first = timezone.localtime().replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    costs = user.exchanges.filter(created__gte=first)
    return costs.aggregate(total=models.Sum("cost", default=0))["total"]
