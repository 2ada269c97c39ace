"""A window with a Stop button. Run: OPENAI_API_KEY=... python tk_window.py"""

import queue
import threading
import tkinter as tk

import reasonix


class Window(tk.Tk):
    def __init__(self, agent):
        super().__init__()
        self.title("Ask")
        self.agent, self.cancel, self.inbox = agent, threading.Event(), queue.SimpleQueue()
        self.answer = tk.Text(self, wrap="word", width=60, height=12)
        self.question = tk.Entry(self)
        self.stop = tk.Button(
            self, text="Stop", state="disabled", command=lambda: self.cancel.set()
        )
        self.answer.pack(fill="both", expand=True)
        self.stop.pack(side="right")
        self.question.pack(fill="both", expand=True)
        self.question.bind("<Return>", self.ask)
        self.question.focus()
        self.show()

    def ask(self, event=None):
        if self.stop["state"] == "disabled":
            self.stop["state"] = "normal"
            self.answer.delete("1.0", "end")
            self.cancel = threading.Event()  # One that was set stays set: each run gets its own.
            work = (self.question.get(), self.cancel)
            threading.Thread(target=self.work, args=work, daemon=True).start()

    def work(self, question, cancel):
        """Runs on its own thread, so it touches no widget."""
        try:
            for chunk in self.agent.stream(question, cancel=cancel):
                self.inbox.put(chunk)
        except reasonix.ReasonixError as error:
            self.inbox.put(error)

    def show(self):
        while not self.inbox.empty():
            item = self.inbox.get()
            if isinstance(item, reasonix.Text):
                self.answer.insert("end", item.text)
            elif isinstance(item, reasonix.Restart):
                self.answer.delete("1.0", "end")
            elif isinstance(item, reasonix.CancelledError):
                self.answer.insert("end", " [stopped]")
            elif isinstance(item, reasonix.ReasonixError):
                self.answer.insert("end", f"\n[{item}]")
            if isinstance(item, (reasonix.Finished, reasonix.ReasonixError)):
                self.stop["state"] = "disabled"
        self.after(20, self.show)


if __name__ == "__main__":
    Window(reasonix.Agent(reasonix.connect("openai/gpt-6-luna"))).mainloop()
