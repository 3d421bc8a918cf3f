from lab import lens


def test_a_recording_that_is_named_twice_counts_once(netns, tmp_path):
    path = lens.run(tmp_path, ["true"], "--probes=process").path
    (link := tmp_path / "latest").symlink_to(path)
    assert lens.call("report", path, link, path).stdout == lens.call("report", path, check=True).stdout
