"""Prompt the technician at a terminal, or read the answers from `--answer` options."""

import select
import sys
import termios
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from rich.console import Console

from spudsort.errors import InputError
from spudsort_calibration import input_parsers

QUESTION_NAMES = (
    *("stop-service", "start-service", "resume", "start-empty", "save"),
    *("camera", "size", "width", "speed", "surface", "roller-pitch", "roller-diameter", "roller-turn"),
    *("chip", "polarity", "keep-ejectors", "banks", "bank-name", "pins", "lanes-from", "lanes-to"),
    *("heartbeat-pin", "feed-permit-pin", "air-pin", "guard-pin", "lens-height", "paper", "accept-light"),
    *("ruler", "card", "keep-width", "sheet-from-edge", "keep-timing", "encoder-pin"),
    *("distance", "past-end", "belt-end", "go-ahead", "nozzle", "hit", "open-page", "new-password"),
)

Result = TypeVar("Result")


class UserAbortError(InputError):
    """The technician chose to stop, so no enclosing `run_with_retry` may offer a retry."""


class Prompter:
    """The wizard's terminal input and output.

    Each of `scripted_answers` is NAME=VALUE; a repeated question consumes its answers in order. `assume_yes` accepts
    the defaults and gives consent. `as_json` sends messages to stderr. Either flag disables interactive prompts.
    """

    def __init__(
        self, scripted_answers: Sequence[str] = (), *, assume_yes: bool = False, as_json: bool = False
    ) -> None:
        self.console = Console(stderr=as_json, markup=False, highlight=False, emoji=False)
        self.is_interactive = sys.stdin.isatty() and not (assume_yes or as_json)
        self.get_simulated_answer: Callable[[str], str | None] = lambda _: None
        self.assume_yes = assume_yes
        self._scripted_answers: dict[str, deque[str]] = defaultdict(deque)
        for answer in scripted_answers:
            name, separator, value = answer.partition("=")
            if not separator or name.strip().lower() not in QUESTION_NAMES:
                raise InputError(
                    f"--answer {answer}: give NAME=VALUE, with one of these names: {', '.join(QUESTION_NAMES)}."
                )
            self._scripted_answers[name.strip().lower()].append(value.strip())

    def print_message(self, text: str, style: str | None = None) -> None:
        self.console.print(text, style=style, soft_wrap=True)

    def print_warning(self, text: str) -> None:
        self.print_message(text, "yellow")

    def print_with_beep(self, text: str) -> None:
        """Ring the terminal bell and print `text`, for a technician who is watching the machine."""
        self.console.bell()
        self.print_message(text)

    def ask_question(
        self, name: str, question: str, parse_answer: Callable[[str], Result], default: str | None = None
    ) -> Result:
        """Return the parsed answer to `question`, whose `--answer` name is `name`.

        In a simulation, the simulated answer replaces `default`.
        """
        assert name in QUESTION_NAMES
        default = self.get_simulated_answer(name) or default
        scripted_answer = None if self.is_interactive else default
        if self._scripted_answers[name]:
            scripted_answer = self._scripted_answers[name].popleft()
        if scripted_answer is not None:
            self.print_message(f"{question} {scripted_answer}")
            try:
                return parse_answer(scripted_answer)
            except ValueError as error:
                raise InputError(f"--answer {name}={scripted_answer}: {error}") from error
        if not self.is_interactive:
            raise InputError(f"{question} This run is not interactive, so add: --answer {name}=VALUE")
        prompt = question if default is None else f"{question} [{default}]"
        while True:
            try:
                return parse_answer(self._read_line(prompt) or default or "")
            except ValueError as error:
                self.print_warning(str(error))

    def ask_number(
        self,
        name: str,
        question: str,
        limits: tuple[float, float],
        default: float | None = None,
        units: Mapping[str, float] = input_parsers.LENGTH_UNITS,
    ) -> float:
        """Return a number within `limits`, in the first of `units`."""
        return self.ask_question(
            name,
            question,
            lambda text: input_parsers.parse_number(text, *limits, units),
            None if default is None else f"{default:g}",
        )

    def ask_integer(self, name: str, question: str, limits: tuple[int, int], default: int) -> int:
        return self.ask_question(name, question, lambda text: input_parsers.parse_integer(text, *limits), str(default))

    def ask_optional_pin(self, name: str, question: str, default: int | None) -> int | None:
        default_text = "none" if default is None else str(default)
        return self.ask_question(name, question, input_parsers.parse_optional_pin, default_text)

    def ask_choice(self, name: str, question: str, options: Sequence[str], default: str | None = None) -> str:
        return self.ask_question(
            name, f"{question} ({'/'.join(options)})", lambda text: input_parsers.parse_choice(text, options), default
        )

    def ask_yes_no(self, name: str, question: str, *, default: bool) -> bool:
        return self.ask_choice(name, question, ("yes", "no"), "yes" if default else "no") == "yes"

    def ask_consent(self, name: str, question: str) -> bool:
        """Ask before changing the machine. A non-interactive run consents only with `--answer` or `--yes`."""
        if self.is_interactive:
            termios.tcflush(sys.stdin, termios.TCIFLUSH)  # a buffered Enter must not count as consent
        return self.ask_yes_no(name, question, default=self.is_interactive or self.assume_yes)

    def wait_for_enter(self, instruction: str) -> None:
        """Print `instruction` and block until Enter is pressed. Does nothing in a non-interactive run."""
        if self.is_interactive:
            self._read_line(f"{instruction} Then press Enter.")

    def poll_enter_key(self, timeout_s: float) -> bool:
        """Return whether Enter is pressed within `timeout_s`."""
        if select.select([sys.stdin], [], [], timeout_s)[0]:
            input()
            return True
        return False

    def run_with_retry(self, action: Callable[[], Result], *, can_retry: bool = True) -> Result:
        """Return the result of `action`. On InputError in an interactive run, print the error and offer a retry.

        Pass `can_retry=False` for recorded input, which would fail again in the same way.
        """
        while True:
            try:
                return action()
            except InputError as error:
                if isinstance(error, UserAbortError) or not (self.is_interactive and can_retry):
                    raise
                self.print_warning(str(error))
                if self._read_line("Press Enter to try again, or type q to stop.").lower().startswith(("q", "n")):
                    raise UserAbortError("Stopped.") from error

    def _read_line(self, prompt: str) -> str:
        self.console.print(prompt, style="bold", end=" ", soft_wrap=True)
        return input().strip()
