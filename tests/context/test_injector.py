"""Every Python beneath `run` has the publisher, and no program can tell."""

import os
import platform
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from lab import compile, lens

from otel_lens import context
from otel_lens.context import injection

pytestmark = pytest.mark.system

PLAIN = {"PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/bin", "LANG": "C.UTF-8"}
HAS_PUBLISHER = "import sys; print('_otel_lens_publisher' in sys.modules)"
SLOW_SPAN = """
import time
from opentelemetry.sdk.trace import TracerProvider
with TracerProvider().get_tracer("test").start_as_current_span("slow") as span:
    time.sleep(0.12)
print(f"{span.context.span_id:016x}")
"""
FUNCTIONS = ["execve", "execv", "execvp", "execvpe", "execl", "execle", "execlp", "fexecve", "execveat"]
FUNCTIONS += ["posix_spawn", "posix_spawnp", "system", "popen"]
NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
BUILDS = {
    "glibc": ((), compile.GCC),
    "asan": (("-fsanitize=address",), compile.GCC),
    "static_asan": (("-fsanitize=address", "-static-libasan"), compile.GCC),
    "musl": ((), ("musl-gcc",)),
}


def starter(build="glibc"):
    flags, compiler = BUILDS[build]
    return compile.program(f"starter_{build}", "starter.c", *flags, compiler=compiler)


def outcome(command, env, **options):
    done = subprocess.run(command, env=env, capture_output=True, text=True, **options)
    return done.returncode, done.stdout, done.stderr


def injected(*command, env=PLAIN, **options):
    env = injection.environment(command, env | {context.HANDOVER: "nobody listens"})
    return outcome(command, env, **options)


def assert_unchanged(*command, env=PLAIN, status=0, **options):
    """Compares it with its run alone, both as the command of `run` and as a child of that."""
    for launcher in (), ("/usr/bin/env",):
        alone = outcome([*launcher, *command], env, **options)
        assert alone[0] == status and (alone[1] or alone[2]), alone
        assert injected(*launcher, *command, env=env, **options) == alone
    return alone[1]


def test_a_makefiles_default_and_a_childs_own_path_work_and_get_budgets(tmp_path, netns):
    for folder in "src", "lib":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"in_{folder}.py").write_text(SLOW_SPAN)
    child = f"import subprocess; subprocess.run(['{sys.executable}', '-m', 'in_lib'], env=OWN)"
    (tmp_path / "parent.py").write_text("OWN = {'PYTHONPATH': 'lib'}; " + child)
    (tmp_path / "Makefile").write_text(
        f"export PYTHONPATH ?= src\nall:\n\t{sys.executable} -m in_src\n\t{sys.executable} parent.py\n"
    )
    recording = lens.run(tmp_path, ["make", "-s", "-C", tmp_path], "--probes", "tcp")
    spans = recording.result.stdout.split()
    assert len(spans) == 2 and {span.parent_id for span in recording.spans("time budget")} == set(spans)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_way_to_start_a_program_takes_it_along_unseen(function, tmp_path):
    (script := tmp_path / "script.py").write_text(HAS_PUBLISHER)
    python = "python" if function in ("execvp", "execvpe", "execlp", "posix_spawnp") else sys.executable
    assert injected(starter(), function, python, script) == (0, "True\n", "")
    assert_unchanged(starter(), function, starter(), "-")
    assert injected(starter(), function, "/missing", "-") == outcome(
        [starter(), function, "/missing", "-"], PLAIN
    )


@pytest.mark.extended
@pytest.mark.parametrize("own", [{}, {"PYTHONPATH": ""}, {"PYTHONPATH": "/a::b"}], ids=str)
def test_every_python_sees_and_hands_on_its_own_environment(any_python, own):
    script = (
        "import os, sys; print(sys.path, sorted(os.environ.items())); sys.stdout.flush(); os.system('env')"
    )
    assert_unchanged(any_python, "-c", script, env=PLAIN | own)


@pytest.mark.parametrize("options", ["-S", "-uS", "-W ignore -S", "-I", "-E"])
def test_an_isolated_python_is_left_alone(options):
    script = f"{HAS_PUBLISHER}; print(sys.path)"
    assert assert_unchanged(sys.executable, *options.split(), "-c", script).startswith("False")


@pytest.mark.parametrize(
    "launcher",
    [
        "env -i",
        "env PYTHONPATH=/elsewhere",
        "env LD_PRELOAD=libm.so.6",
        "env LD_PRELOAD=",
        "busybox env",
        "bash -c '\"$@\"; true' bash",
        "./script",
        "./script_with_no_first_line",
        "env ./script_with_no_first_line",
    ],
)
def test_it_reaches_python_through_launchers(launcher, tmp_path):
    for name, first in ("script", "#! /usr/bin/env bash\n"), ("script_with_no_first_line", ""):
        (tmp_path / name).write_text(f'{first}"$@"\n')
        (tmp_path / name).chmod(0o755)
    command = ["sh", "-c", f'{launcher} "$@"', "sh", sys.executable, "-Wignore::SyntaxWarning", "-c"]
    assert injected(*command, HAS_PUBLISHER, cwd=tmp_path) == (0, "True\n", "")


@pytest.mark.parametrize("own", [{}, {"LD_PRELOAD": ""}, {"LD_PRELOAD": "libm.so.6 librt.so.1"}], ids=str)
def test_the_programs_own_preloads_stay_as_they_are(own, tmp_path):
    (tmp_path / "Makefile").write_text("export LD_PRELOAD ?= libm.so.6\nall:\n\tenv | sort; env\n")
    printed = assert_unchanged("make", "-sC", tmp_path, env=PLAIN | own)
    assert f"LD_PRELOAD={own.get('LD_PRELOAD', 'libm.so.6')}\n" in printed
    assert_unchanged(starter(), "system", starter(), "-", env=PLAIN | own)
    # As psutil reads it: up to the first empty entry.
    script = "print(open('/proc/self/environ').read().split('\\0\\0')[0].strip('\\0'))"
    assert_unchanged(sys.executable, "-c", script, env=own | PLAIN)


@pytest.mark.parametrize("place", ["thread", "handler", "crash"])
def test_a_program_starts_another_from_a_small_stack_or_a_crash_handler(place):
    assert_unchanged(compile.program("cramped", "cramped.c"), place, "/bin/echo", "started")


@pytest.mark.parametrize("own", [{}, {"LD_PRELOAD": "libm.so.6"}], ids=str)
def test_the_auxiliary_vector_still_follows_the_environment(own):
    printed = assert_unchanged(compile.program("cramped", "cramped.c"), "vector", env=PLAIN | own)
    assert int(printed) == os.sysconf("SC_PAGESIZE")


def test_it_reaches_a_script_beneath_a_static_or_setuid_launcher(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "bin").mkdir()
    (folder / "serve").write_text(f"#!{sys.executable}\n{HAS_PUBLISHER}")
    (folder / "pixi").write_text(f"#!{shutil.which('busybox')} sh\nserve")
    for script in folder.iterdir():
        script.chmod(0o755)
    (setuid := Path(shutil.copy("/usr/bin/env", tmp_path))).chmod(0o4755)  # as `su` is to root
    env = {"PATH": f"{folder}:{PLAIN['PATH']}"}
    for command in (
        ["busybox", "env", "serve"],
        ["busybox", "sh", "-c", "bin/serve --now"],
        ["serve"],
        ["pixi", "run", "task"],
        [str(setuid), "serve"],
    ):
        assert injected(*command, env=env) == (0, "True\n", ""), command


@pytest.mark.parametrize("build", ["asan", "musl", pytest.param("static_asan", marks=pytest.mark.extended)])
def test_a_program_that_could_not_load_it_is_left_alone(build):
    assert_unchanged(starter(build))


if platform.machine() == "x86_64":

    def test_a_32_bit_program_is_left_alone():
        assert "GNU C Library" in assert_unchanged("/usr/lib32/libc.so.6")


def test_a_static_program_and_what_it_starts_are_left_alone():
    assert_unchanged("busybox", "env")
    assert_unchanged("busybox", "env", starter("asan"))
    script = 'export PYTHONPATH=${PYTHONPATH:-src}; python -c "import os; print(os.environ)"'
    assert "'src'" in assert_unchanged("busybox", "sh", "-c", script)


def test_a_setuid_program_is_left_alone():
    (program := Path(shutil.copy(starter(), compile.folder() / "setuid"))).chmod(0o4755)
    assert_unchanged(*NOBODY, program)
    shutil.chown(program, 65534)
    program.chmod(0o4755)
    assert_unchanged(program)


def test_a_program_with_capabilities_or_an_apparmor_profile_is_left_alone():
    program = shutil.copy(starter(), compile.folder() / "capable")
    net_bind_service = struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0)
    os.setxattr(program, "security.capability", net_bind_service)
    assert_unchanged(*NOBODY, program)

    script = "mount -t tmpfs none /etc; mkdir /etc/apparmor.d; touch /etc/apparmor.d/usr.bin.grep"
    count = "grep -c otel-lens-injector /proc/self/maps"
    before, after = injected("unshare", "--mount", "sh", "-ec", f"{count}; {script}; {count}")[1].split()
    assert (before != "0", after) == (True, "0")


def test_a_launcher_with_a_strict_seccomp_filter_is_left_alone():
    assert_unchanged(compile.program("strict_launcher", "strict_launcher.c"), starter())


def test_a_chrooted_program_is_left_alone(tmp_path):
    libraries = [word for word in subprocess.getoutput(f"ldd {starter()}").split() if word.startswith("/")]
    subprocess.run(["cp", "--parents", "-L", starter(), *libraries, tmp_path], check=True)
    assert_unchanged("chroot", tmp_path, starter())
    assert_unchanged(
        sys.executable, "-c", f"import os; os.chroot('{tmp_path}'); os.execl('{starter()}', '-')"
    )
    assert_unchanged("busybox", "chroot", tmp_path, starter())
    subprocess.run(["cp", "--parents", injection.INJECTOR, tmp_path], check=True)  # but not its libdl
    assert_unchanged("chroot", tmp_path, starter())


@pytest.mark.parametrize("obstacle", ["chmod 700 $0", "mount -o remount,bind,noexec $0"])
def test_a_program_that_may_not_load_it_is_left_alone(obstacle, tmp_path):
    copy = shutil.copytree(context.FOLDER, tmp_path / "copy")
    script = f'mount --bind {copy} $0 && {obstacle} && exec "$@"'
    assert_unchanged("unshare", "--mount", "sh", "-c", script, context.FOLDER, *NOBODY, starter())


def test_the_loader_lists_only_a_programs_own_libraries():
    for command in ["ldd"], ["env", "LD_TRACE_LOADED_OBJECTS=1"]:
        status, listed, errors = injected(*command, starter())
        assert (status, errors, listed.count("=>")) == (0, "", 1) and "otel-lens" not in listed


def test_a_shell_command_keeps_its_quoting_status_and_errors():
    command = "echo \"$0\" 'a  b' \\' $#\nmissing; exit 3"
    assert assert_unchanged(sys.executable, "-c", f"import os; print(os.system({command!r}))").endswith(
        "768\n"
    )


def test_a_lock_on_the_program_that_is_started_stays(tmp_path):
    (worker := tmp_path / "worker").write_text(f"#!{sys.executable}\n{HAS_PUBLISHER}")
    worker.chmod(0o755)
    script = (
        "import fcntl, os, sys; fcntl.lockf(held := open(sys.argv[1]), fcntl.LOCK_SH); "
        "os.waitpid(os.posix_spawn(sys.argv[1], ['worker'], {}), 0); "
        "print('POSIX' in open(f'/proc/self/fdinfo/{held.fileno()}').read())"
    )
    assert injected(sys.executable, "-c", script, worker) == (0, "True\nTrue\n", "")


def test_an_environment_too_large_to_copy_is_passed_as_it_is():
    script = "import os; os.execve('/usr/bin/env', ['env'], {f'V{n}': '' for n in range(5000)})"
    assert assert_unchanged(sys.executable, "-c", script).count("\n") == 5000


def test_a_folder_that_the_loader_cannot_name_is_given_only_to_python(monkeypatch, tmp_path):
    folder = shutil.copytree(context.FOLDER, tmp_path / "a space")
    monkeypatch.setattr(injection, "INJECTOR", folder / injection.INJECTOR.name)
    assert injected(sys.executable, "-c", HAS_PUBLISHER) == (0, "True\n", "")
    assert_unchanged(starter())
