"""PyTorch's own samples of every operator, forward and backward.

ORTLAB_OPINFO=all        also run every sample of every OpInfo, or at most N of each with ORTLAB_OPINFO=N
ORTLAB_GRADIENTS=torch   the source of gradients, in place of the installed default
"""

import os
from dataclasses import replace

import pytest

from ortlab._engine.lower import pure
from ortlab._engine.lower.table import RULES
from ortlab._engine.partition.regions import ANY_STRIDES

from .opinfo import catalogue, forms, known
from .opinfo.extras import EXTRAS
from .opinfo.harness import Compiled, check
from .opinfo.names import IN_ORT

SWEEP, GRADIENTS = os.environ.get("ORTLAB_OPINFO"), os.environ.get("ORTLAB_GRADIENTS")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="session")
def reached(tmp_path_factory, worker_id):
    """A folder that all workers share, with a file for each entry that lists the rules it reached."""
    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "reached"
    folder.mkdir(exist_ok=True)
    return folder


def varied(name, reached):
    samples = catalogue.varied(name, GRADIENTS)
    draft = reached / f"draft-{os.getpid()}"
    draft.write_text("\n".join(_rule_name(target) for _, compiled in samples for target in compiled.targets))
    draft.replace(reached / str(IN_ORT.index(name)))
    return samples


def _rule_name(target):
    return str(target).partition(" at 0x")[0]  # a function's address differs between workers


@pytest.mark.parametrize("name", IN_ORT)
def test_a_few_samples(name, reached):
    """The operators take turns at the costlier forms."""
    (first, _), *others = varied(name, reached)
    assert forms.as_given(first, GRADIENTS) > 1  # with other values too
    turn, costly = IN_ORT.index(name) % 3, forms.FORMS[1:]
    assert any(form(first, GRADIENTS) for form in costly[turn:] + costly[:turn])
    for sample, compiled in others:
        assert check(compiled, sample)


@pytest.mark.parametrize("name", EXTRAS)
def test_an_overload_without_samples(name):
    assert forms.as_given(EXTRAS[name], GRADIENTS) > 1
    assert not SWEEP or sum(form(EXTRAS[name], GRADIENTS) for form in forms.FORMS[1:])


def test_every_rule_is_reached(reached):
    for at, name in enumerate(IN_ORT):
        if not (reached / str(at)).exists():
            varied(name, reached)
    names = {line for at in range(len(IN_ORT)) for line in (reached / str(at)).read_text().splitlines()}
    names |= {_rule_name(target) for each in map(Compiled, EXTRAS.values()) for target in each.targets}
    with_own_tests = pure.autocast, pure.detach, pure.pack_rows, pure.unpack_rows, pure.grouped_product
    names |= set(map(_rule_name, with_own_tests))
    assert {str(target) for target in RULES if _rule_name(ANY_STRIDES.get(target, target)) not in names} == set()


def _sweep(name, spared):
    """How many comparisons ORT took part in, for each sample that reached it."""
    counts = []
    for dtype in catalogue.DTYPES:
        samples = [replace(each, spared=frozenset(spared)) for each in catalogue.samples_of(name, dtype)[::-1]]
        others = [form for form in forms.FORMS[1:] if dtype.is_floating_point and form.__name__ not in spared]
        for sample in samples if SWEEP == "all" else samples[:: -(-len(samples) // int(SWEEP)) or 1]:
            if runs := forms.as_given(sample, GRADIENTS):
                counts.append(runs + sum(form(sample, GRADIENTS) for form in others))
    return counts


def _known_variations(name):
    return {variation for entry, variation in known.DIFFERENCES if entry == name}


if SWEEP:

    @pytest.mark.parametrize("name", catalogue.opinfos())
    def test_the_sweep(name, record_property):
        """Whatever reaches ORT must match, also by way of its definition in other operators."""
        counts = _sweep(name, spared=_known_variations(name))
        if not counts:
            assert name not in IN_ORT or SWEEP != "all", "no sample reached ORT"
            pytest.skip("no sample reached ORT")
        record_property("samples", len(counts))
        record_property("comparisons", sum(counts))


if SWEEP == "all":

    @pytest.mark.xfail(strict=True, raises=(AssertionError, pytest.fail.Exception))
    @pytest.mark.parametrize(("name", "variation"), known.DIFFERENCES)
    def test_a_known_difference(name, variation):
        """The entry's other variations must pass, in the sweep."""
        _sweep(name, spared=_known_variations(name) - {variation})
