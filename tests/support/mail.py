"""An SMTP server on loopback that keeps what it is sent, and can be told to refuse a recipient."""

import email
import email.policy
import socketserver
import threading
from itertools import takewhile


class MailServer(socketserver.ThreadingTCPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address, self.mails, self.connections = f"127.0.0.1:{self.server_address[1]}", [], 0
        self.answer_to_recipient = "250 ok"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,)).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def url(self, to):
        return f"mailto://{self.address}?from=gpu@lab.test&to={to}"


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.connections += 1
        self.say("220 lab.test")
        for line in self.rfile:
            verb = line[:4].upper()
            if verb == b"DATA":
                self.say("354 go on")
                text = b"".join(each.removeprefix(b".") for each in takewhile(b".\r\n".__ne__, self.rfile))
                self.server.mails.append(email.message_from_bytes(text, policy=email.policy.default))
            self.say({b"RCPT": self.server.answer_to_recipient, b"QUIT": "221 bye"}.get(verb, "250 ok"))

    def say(self, line):
        self.wfile.write(f"{line}\r\n".encode())
