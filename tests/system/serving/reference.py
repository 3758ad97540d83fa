"""A reference model of what a bank serves. It shares no code with the node."""

from dataclasses import dataclass, field


@dataclass
class ReferenceModel:
    """One model, as the ledger and one bank's approvers have left it."""

    version_count: int = 0
    unreadable: set = field(default_factory=set)
    """The versions that read a column which the bank's payments lack."""
    statuses: dict = field(default_factory=dict)
    """The status of each version that has been a champion, ordered by its last time as one."""
    revoked: set = field(default_factory=set)
    refused: set = field(default_factory=set)
    pinned: int | None = None
    is_stopped: bool = False
    served: int | None = None
    served_log: list = field(default_factory=list)
    has_answered: bool = False

    @property
    def champion(self):
        return next((n for n, status in self.statuses.items() if status == "champion"), None)

    def list_unrevoked(self):
        return [n for n in range(1, self.version_count + 1) if n not in self.revoked]

    def apply_vote(self, action, number):
        if action == "revoke":
            self.revoked.add(number)
            if number == self.champion:
                self.statuses[number] = "voted out"
            return
        if self.champion:
            self.statuses[self.champion] = "superseded" if action == "promote" else "voted out"
        if number:
            self.statuses.pop(number, None)
            self.statuses[number] = "champion"

    def can_serve(self, number):
        if number in self.revoked or number in self.refused:
            return False
        return number == self.served or not (self.has_answered and number in self.unreadable)

    def list_champions(self):
        return [n for n in reversed(self.statuses) if self.statuses[n] != "voted out"]

    def list_served_before(self):
        return [n for n in reversed(self.served_log) if self.statuses.get(n) != "voted out"]

    def predict_version(self):
        if self.is_stopped:
            return None
        order = [self.pinned, *self.list_champions()]
        if self.served:
            order += self.list_served_before()
        last_resort = None if self.served in self.refused else self.served
        return next((n for n in order if n and self.can_serve(n)), last_resort)

    def predict_rollback_target(self):
        order = self.list_served_before() + self.list_champions()
        return next((n for n in order if n != self.served and self.can_serve(n)), None)

    def settle(self):
        """Serve the predicted version."""
        self.served = self.predict_version()
        if self.served:
            self.served_log.append(self.served)
