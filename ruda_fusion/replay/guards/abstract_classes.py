"""The guard for what `isinstance` and `issubclass` have said of abstract classes.

Python caches those answers under a token, which changes when any class is registered with any
abstract class. Many imports do that. Our own compilers are among them, and whether they are
imported depends on the disk cache. So a new token is accepted if the call's answers are the same.
"""

import abc
import weakref


class AbstractAnswers:
    """The answers of one call."""

    def __init__(self) -> None:
        # Its only item is the token under which they are known to hold.
        self.tokens = {abc.get_cache_token()}
        # By the ids of an abstract class and of the class that was tested, and by the answer.
        self._answers: dict[tuple[int, int, bool], tuple[weakref.ref[type], ...]] = {}
        # False if an answer has depended on more than two classes, or one has changed.
        self.can_renew = True

    def note(self, abstract: type, tested: type, answer: bool) -> None:
        self._answers[id(abstract), id(tested), answer] = weakref.ref(abstract), weakref.ref(tested)

    def renew(self) -> bool:
        """Accept the present token, if all the answers still hold. Returns whether they do."""
        token = abc.get_cache_token()
        for (*_, answer), references in self._answers.items():
            abstract, tested = (own() for own in references)
            if self.can_renew:
                is_alive = abstract is not None and tested is not None
                self.can_renew = is_alive and _includes(abstract, tested) is answer
        if self.can_renew:
            self.tokens.clear()
            self.tokens.add(token)
        return self.can_renew


_includes = vars(abc.ABCMeta)["__subclasscheck__"]
