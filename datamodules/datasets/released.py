"""A run that began with states of version 1 goes on under the rules of that time.

It keeps its crop limit and its colours, holds out by position, trains on records that are held out
too, and does not fit an extra image to its target. Later states say so under "released".
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from datamodules.plan.position import FORMS, Fingerprint
from datamodules.plan.references import RecordsOfManyForms
from datamodules.plan.schedules import Schedule

RELEASED = "released"
HOLD_OUT_MOVES = (
    "This run held out its val_fraction by position, which other records would upset. From now on "
    "it goes by key, so some validation records have been trained on. Give val= to avoid that."
)


class ReleasedRules(NamedTuple):
    """Of one source."""

    max_crop: float | None
    color_profile: str


def released_rules(
    state: Mapping[str, Any], saved_options: Mapping[str, Any], sources: int
) -> list[ReleasedRules] | None:
    """For each source. `saved_options` are the checkpoint's hyperparameters, if there are any."""
    if state["version"] > 1:
        rules = [ReleasedRules(*values) for values in state.get(RELEASED, ())]
    else:
        limits = state["fingerprint"].get("max_crop", " + ".join(["None"] * sources)).split(" + ")
        options = [own.get("init_args", {}) for own in saved_options.get("sources", ())]
        options = options or [saved_options] * len(limits)
        rules = [
            ReleasedRules(
                None if limit == "None" else float(limit), own.get("color_profile", "ignore")
            )
            for limit, own in zip(limits, options, strict=False)
        ]
    return rules if len(rules) == sources else None


def describe_rules(rules: list[ReleasedRules]) -> str:
    limits, colours = (
        " and ".join(dict.fromkeys(map(repr, own))) for own in zip(*rules, strict=True)
    )
    return (
        f"The checkpoint is of an earlier release, so this run goes on as it began: with "
        f"max_crop={limits}, color_profile={colours}, and any val_fraction held out by position."
    )


def as_of_now(then: Fingerprint, now: Fingerprint, version: int) -> Fingerprint:
    """A state's fingerprint, with what version 1 did not record taken to be unchanged."""
    return {**then, FORMS: now[FORMS]} if version == 1 and FORMS in now else then


def ignoring_forms(schedule: Schedule) -> Schedule | None:
    """The schedule of the time when all references had their target's size, if that differs."""
    sources = [
        own.ignoring_forms if isinstance(own, RecordsOfManyForms) else own
        for own in schedule.sources
    ]
    return None if sources == list(schedule.sources) else replace(schedule, sources=sources)
