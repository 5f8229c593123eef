"""Trying settings, and then confirming the best of them on new seeds."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import psutil

from voltrl.collectors.workers.shipping import Shipped
from voltrl.evaluation.differences import Verdict, paired_difference
from voltrl.evaluation.metrics import without_nan
from voltrl.runs.placing import HOME, claiming, leaving_no_empty_folders, new_version
from voltrl.runs.resolver import Command, has_gpu
from voltrl.runs.search import folder as stored
from voltrl.runs.search.pool import Job, Pool
from voltrl.runs.search.space import Space
from voltrl.runs.stored import read_record, surveys_in
from voltrl.settings import Range, SetupError
from voltrl.utils.errors import missing_extra
from voltrl.utils.flat import Flat, flatten, texts, typed
from voltrl.utils.machine import usable_cores
from voltrl.utils.objects import as_plain
from voltrl.utils.printing import printable, wrapped

try:
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
except ModuleNotFoundError as error:
    raise missing_extra("A search", "optuna") from error

_MOST_TRIALS = 10_000
"""Trials count their seeds up from the search's own, and the confirmation's begin after these."""
_BYTES_PER_JOB = 10**9
_RANDOM_TRIALS = 8
_REPEATED_SHARE = 0.2
"""The last trials repeat the leading settings, since one run's score is partly luck."""
_EPISODES = 30


class Task(NamedTuple):
    """What is to be tuned. Both functions take the settings that go over the user's."""

    resolve: Callable[[Flat], Command]
    train: Callable[[Flat], Any]
    """It is called in another process."""


@dataclass(frozen=True)
class Search:
    """A finished search."""

    dir: Path
    settings: Flat
    """The settings to use: the winner's if new seeds have confirmed them, and otherwise none."""
    verdict: Verdict
    """How the winner did against the defaults on new seeds."""
    winner: Flat
    """The settings that scored best in the search, apart from the defaults."""
    difference: float | None
    """The winner's mean score on the new seeds, less that of the defaults."""
    difference_sem: float | None
    scores: dict[str, list[float | None]]
    """The `winner`'s and the `defaults`' score on each new seed, or None where a run failed."""
    trials: list[dict[str, Any]] = field(repr=False)
    """Each trial's `settings`, `score` and `error`."""


def search(
    task: Task,
    trials: int,
    space: Mapping[str, Any] | None,
    seeds: int,
    jobs: int | None,
    sampler: Any,
) -> Search:
    """The arguments are those of `voltrl.tune`."""
    Range(at_least=2, at_most=_MOST_TRIALS).require("trials", trials)
    Range(at_least=2, at_most=_MOST_TRIALS).require("seeds", seeds)
    Range(at_least=1).require("jobs", jobs)
    command = task.resolve({})
    start = flatten(command.config)
    space_ = _checked_space(task, command, space)
    given = command.config["run_dir"]
    folder = Path(given).expanduser() if given else new_version(HOME / f"tune-{start['name']}")
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    pool = Pool(jobs or _affordable_jobs(start))
    try:
        with leaving_no_empty_folders(folder, not given), claiming(folder), closing(pool):
            stored.open_search(folder, start, space_.described())
            searcher = _Searcher(task, command, space_, folder, pool, sampler)
            print(wrapped(f"Search: {folder}, over {', '.join(space_.distributions)}"), flush=True)
            searcher.explore(trials)
            return searcher.conclude(seeds)
    except KeyboardInterrupt:
        print(f"Interrupted. To go on, repeat this with run_dir={folder}")
        raise
    finally:
        optuna.logging.set_verbosity(verbosity)


def _checked_space(task: Task, command: Command, given: Mapping[str, Any] | None) -> Space:
    from voltrl.runs.building import build, completed
    from voltrl.runs.trainer import has_one_rank

    parts = build(completed(command).config)
    if not parts.data.evaluates:
        raise SetupError("A search compares scores, so it needs an environment. Give one.")
    if not has_one_rank(parts.trainer_arguments):
        raise SetupError(
            "A search runs its trials side by side, each on one device. Set devices=1."
        )
    if given is None:
        usual = parts.algorithm.search_space
        return Space.around(usual, flatten(command.config), set(command.own))
    if taken := {"seed", "run_dir"} & given.keys():
        raise SetupError(f"The search gives each trial its {taken.pop()}. Give just one value.")
    for settings in (space := Space(given)).samples():
        completed(task.resolve(settings))
    return space


def _affordable_jobs(start: Flat) -> int:
    if start["trainer.accelerator"] != "cpu" and has_gpu():
        return 1
    each = 1 + (start["workers"] if isinstance(start.get("workers"), int) else 0)
    return max(1, min(usable_cores() // each, psutil.virtual_memory().available // _BYTES_PER_JOB))


class _Searcher:
    def __init__(
        self, task: Task, command: Command, space: Space, folder: Path, pool: Pool, sampler: Any
    ) -> None:
        self._task, self._space, self._folder, self._pool = task, space, folder, pool
        self._start = flatten(command.config)
        # Each trial takes one core and keeps little, unless the user has chosen otherwise.
        lean: Flat = {"workers": 0, "threads": 1, "checkpoint.keep_best": 0}
        # Trials that all stopped on one score would differ only by luck.
        lean["stop_at_score"] = None
        lean["eval.episodes"] = max(self._start["eval.episodes"], _EPISODES)
        self._lean = {key: value for key, value in lean.items() if key not in command.own}
        self._journal = folder / "journal.log"
        # The folder's claim keeps other searches out, so any lock is one that a killed search left.
        self._journal.with_suffix(".log.lock").unlink(missing_ok=True)
        try:
            lock = JournalFileOpenLock(str(self._journal))
            storage = JournalStorage(JournalFileBackend(str(self._journal), lock))
            self._study = optuna.create_study(
                storage=storage, study_name="search", direction="maximize", load_if_exists=True
            )
        except (LookupError, TypeError, ValueError) as error:
            raise SetupError(f"{self._journal} is damaged. Restore it.") from error
        self._study.sampler = sampler or optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS,
            # A continued search must not draw its first numbers again.
            seed=(self._start["seed"] + len(self._study.trials)) % 2**32,
            # Jointly, it would leave out a setting whose default lies outside the space.
            multivariate=all(key in space.drawn(self._start) for key in space.distributions),
            constant_liar=True,
        )

    def explore(self, trials: int) -> None:
        waiting = self._to_try(trials)
        while True:
            while self._pool.has_room and (trial := next(waiting, None)):
                run = self._run_of(trial.number)
                if stored.has_finished(run):
                    self._record(trial.number, None, trials)
                else:
                    seed = self._start["seed"] + trial.number
                    self._begin(trial.number, self._settings_of(trial), seed, run)
            if not self._pool.is_busy:
                return
            self._record(*self._pool.next_ended(), trials)

    def conclude(self, seeds: int) -> Search:
        trials = self._results()
        if (number := _best_of(trials)) is None:
            errors = (trial["error"] for trial in trials if trial["error"])
            raise SetupError(
                f"No trial with other settings than the defaults has a score. {next(errors, '')}"
            )
        winner = trials[number]["settings"]
        print(f"Trial {number} did best. It and the defaults now train on {seeds} new seeds.")
        scores = self._confirm({"winner": (number, winner), "defaults": (0, {})}, seeds)
        if all(score is None for own in scores.values() for score in own):
            raise SetupError(
                "Every run on the new seeds has failed. Mend the cause, which the logs in "
                f"{self._folder}/confirmed show, and repeat this with run_dir={self._folder}"
            )
        # A run that has failed counts as the worst that was seen.
        seen = [*scores["winner"], *scores["defaults"], *(trial["score"] for trial in trials)]
        worst = min(score for score in seen if score is not None)
        filled = [[worst if x is None else x for x in own] for own in scores.values()]
        gap = paired_difference(*filled)
        settings = winner if gap.verdict == "better" else {}
        found = Search(self._folder, settings, gap.verdict, winner, *gap[:2], scores, trials)
        stem = f"result-{len(trials)}-trials-{seeds}-seeds"
        file = stored.keep_result(self._folder, stem, as_plain(asdict(found)))
        means = f"the winner scores {fmean(filled[0]):.4g} and the defaults {fmean(filled[1]):.4g}"
        print(f"On the new seeds {means}, a difference of {gap}.")
        if failed := [*scores["winner"], *scores["defaults"]].count(None):
            print(f"{failed} of these runs failed, and count as the lowest score, {worst:.4g}.")
        advice = {
            "better": f"The winner is better. Use: {typed(winner)}",
            "worse": "The defaults are better, and the winner was lucky. Keep the defaults.",
            "within noise": "That is within noise, so the defaults are as good. Keep them.",
        }
        print(printable(advice[gap.verdict]), f"The results are in {file}", sep="\n", flush=True)
        return found

    def _to_try(self, trials: int) -> Iterator[Any]:
        """The trials that an interruption has left, and then new ones."""
        study, states = self._study, optuna.trial.TrialState
        yield from study.get_trials(states=[states.RUNNING])
        defaults = self._space.drawn(self._start)
        if not study.trials:
            study.enqueue_trial(defaults)
        if study.get_trials(states=[states.WAITING]):
            yield study.ask({key: self._space.distributions[key] for key in defaults})
        while (begun := len(study.get_trials(deepcopy=False))) < trials:
            is_late = trials - begun <= _REPEATED_SHARE * trials
            if is_late and (leader := _best_of(self._results())) is not None:
                study.enqueue_trial(study.trials[leader].params)
            yield study.ask(self._space.distributions)

    def _results(self) -> list[dict[str, Any]]:
        return [
            without_nan({"settings": self._settings_of(trial), "score": trial.value})
            | {"error": trial.user_attrs.get("error")}
            for trial in self._study.trials
        ]

    def _settings_of(self, trial: Any) -> Flat:
        """The settings in which a trial differs from the defaults."""
        drawn = self._space.settings(trial.params) if trial.number else {}
        return {key: value for key, value in drawn.items() if value != self._start.get(key, ...)}

    def _run_of(self, number: int) -> Path:
        return self._folder / "trials" / str(number)

    def _begin(self, name: Any, settings: Flat, seed: int, run: Path) -> None:
        own = self._lean | settings | {"seed": seed % 2**32, "run_dir": str(run.absolute())}
        shipped = Shipped((self._task.train, own), texts([self._start, own]))
        self._pool.start(Job(name, shipped, run.absolute().with_name(f"{run.name}.log")))

    def _record(self, number: int, error: str | None, trials: int) -> None:
        run = self._run_of(number)
        summary, score = read_record(run / "summary.json"), stored.score_in(run)
        if error and not number and not summary:
            self._give_up(f"The defaults could not start. {error}")
        if not number and any(each.is_opposed for each in surveys_in(summary, run).values()):
            self._give_up("A policy's score against itself says nothing. Set env.rival=random.")
        if score is None:
            error = (error or "Its score is not finite.").splitlines()[0]
            optuna.Trial(self._study, number).set_user_attr("error", error)
        # Optuna would pass over a trial that it is told has failed, and try its like again.
        trial = self._study.tell(number, -math.inf if score is None else score)
        ended = len(self._study.get_trials(False, [optuna.trial.TrialState.COMPLETE]))
        settings = typed(self._settings_of(trial)) or "the defaults"
        outcome = (
            f"failed with {settings}. {error}"
            if score is None
            else f"scored {score:.4g} with {settings}"
        )
        print(printable(f"[{ended}/{trials}] Trial {number} {outcome}"), flush=True)

    def _give_up(self, cause: str) -> None:
        """Refuse the search. If it has no score yet, its folder takes other settings afterwards."""
        self._pool.close()
        if not any(math.isfinite(x.value) for x in self._study.trials if x.value is not None):
            stored.clear(self._folder)
        raise SetupError(cause)

    def _confirm(
        self, sides: dict[str, tuple[int, Flat]], seeds: int
    ) -> dict[str, list[float | None]]:
        runs: dict[str, list[Path]] = defaultdict(list)
        waiting = []
        for seed in range(first := self._start["seed"] + _MOST_TRIALS, first + seeds):
            for side, (number, settings) in sides.items():
                runs[side].append(run := self._folder / "confirmed" / f"{number}" / f"seed{seed}")
                # A report labels its groups by their names.
                named = settings | {"name": f"trial-{number}" if number else "defaults"}
                waiting += [] if stored.has_finished(run) else [((side, run), named, seed, run)]
        while waiting or self._pool.is_busy:
            while waiting and self._pool.has_room:
                self._begin(*waiting.pop(0))
            (side, run), error = self._pool.next_ended()
            score = stored.score_in(run)
            outcome = f"failed. {error or ''}" if score is None else f"scored {score:.4g}"
            print(printable(f"On {run.name} the {side} {outcome}"), flush=True)
        return {side: [*map(stored.score_in, own)] for side, own in runs.items()}


def _best_of(trials: list[dict[str, Any]]) -> int | None:
    """The first trial of the most promising settings that never failed, apart from the defaults.

    Each one's mean includes one typical score, so that several good runs outweigh a lucky one.
    """
    alike: dict[str, list[int]] = defaultdict(list)
    for number, trial in enumerate(trials):
        has_ended = trial["score"] is not None or trial["error"]
        alike[repr(trial["settings"])] += [number] * bool(trial["settings"] and has_ended)
    scores = {own[0]: [trials[n]["score"] for n in own] for own in alike.values() if own}
    scores = {number: own for number, own in scores.items() if None not in own}
    if not scores:
        return None
    typical = median(map(fmean, scores.values()))
    return max(scores, key=lambda number: fmean([*scores[number], typical]))
