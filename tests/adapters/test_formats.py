"""What is found in a published template."""

from tests.support.scripted import published_format


def test_two_probes_of_a_template_find_the_same():
    """Otherwise each probe of an unchanged server is logged as news."""
    first, second = (published_format.__wrapped__("Qwen-Qwen3-0.6B").format for _ in range(2))
    assert first.calls
    assert first == second
