from otel_lens.model.bounded import BoundedDict


def test_the_entry_assigned_longest_ago_is_evicted_and_reported():
    evicted = []
    kept = BoundedDict(2, lambda *entry: evicted.append(entry))
    kept["a"], kept["b"], kept["a"], kept["c"] = 1, 2, 3, 4
    assert (list(kept.items()), evicted) == ([("a", 3), ("c", 4)], [("b", 2)])


def test_reading_does_not_renew_an_entry():
    kept = BoundedDict(2)
    kept["a"], kept["b"] = 1, 2
    assert kept["a"] == kept.setdefault("a", 5) == 1
    kept.setdefault("c", 3)
    assert list(kept) == ["b", "c"]
