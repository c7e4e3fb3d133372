"""The guard for what `isinstance` and `issubclass` have said of abstract classes.

Python caches those answers until any class is registered with any abstract class, which many
imports do. Our own compilers are among them, and whether they are imported depends on the disk
cache. So a registration fails the guard only if it changes one of the call's answers.
"""

import abc
import weakref


class AbstractAnswers:
    """The answers of one call. Calling it tells whether all of them still hold."""

    def __init__(self) -> None:
        self._token = abc.get_cache_token()
        # By the ids of an abstract class and of the class that was tested, and by the answer.
        self._answers: dict[tuple[int, int, bool], tuple[weakref.ref[type], ...]] = {}
        # False if an answer has depended on more than two classes.
        self.can_ask_again = True

    def note(self, abstract: type, tested: type, answer: bool) -> None:
        self._answers[id(abstract), id(tested), answer] = weakref.ref(abstract), weakref.ref(tested)

    def __call__(self) -> bool:
        if (token := abc.get_cache_token()) != self._token and self._are_unchanged():
            self._token = token
        return token == self._token

    def _are_unchanged(self) -> bool:
        """A class that has died raises, which fails the guard too."""
        return self.can_ask_again and all(
            abc.ABCMeta.__subclasscheck__(abstract(), tested()) is answer  # type: ignore[arg-type]
            for (*_, answer), (abstract, tested) in self._answers.items()
        )
