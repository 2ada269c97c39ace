from django.contrib.auth.models import User
from django.core.management import BaseCommand, call_command

ORDERS = {
    "ada": {"Brass teapot": "34.00", "Linen napkins": "18.50"},
    "grace": {"Desk lamp": "59.00"},
}


class Command(BaseCommand):
    help = "Make the database and two customers, and serve the chat on this machine."

    def add_arguments(self, parser):
        parser.add_argument("port", nargs="?", type=int, default=8000)
        parser.add_argument("--no-server", action="store_true")

    def handle(self, port, no_server, **options):
        call_command("migrate", verbosity=0)
        for name, orders in ORDERS.items():
            if not User.objects.filter(username=name):
                user = User.objects.create_user(name, password="demo")
                for item, dollars in orders.items():
                    user.orders.create(item=item, dollars=dollars)
        self.stdout.write("Log in as ada or grace, with the password demo.")
        if not no_server:
            call_command("runserver", f"127.0.0.1:{port}", use_reloader=False)
