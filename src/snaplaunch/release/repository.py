"""Ask git about a checkout."""

import functools
import os
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.runs.folder import META


def checkout_root(folder: Path) -> Path | None:
    """Return the top of the git checkout or worktree that holds `folder`."""
    for candidate in (folder, *folder.parents):
        if (candidate / META).is_dir():  # a run, whose .git is only a stub
            continue
        if (candidate / ".git").is_file() or (candidate / ".git" / "HEAD").is_file():
            return candidate
    return None


@functools.cache
def commit_of(folder: Path) -> str | None:
    repository = Repository.around(folder) if folder.is_dir() else None
    return repository.commit() if repository else None


@dataclass(frozen=True)
class Repository:
    """A folder in a git checkout. Paths are relative to that folder."""

    folder: Path

    @classmethod
    def around(cls, folder: Path) -> "Repository | None":
        return cls(folder) if checkout_root(folder) else None

    def commit(self) -> str | None:
        return self.git("rev-parse", "--verify", "--quiet", "HEAD", allow=1).decode() or None

    def tracked(self) -> list[str]:
        return self._paths("ls-files", "-z", "--cached")

    def untracked(self) -> list[str]:
        return self._paths("ls-files", "-z", "--others", "--exclude-standard")

    def edited(self) -> list[str]:
        """Tracked paths that differ from the last commit."""
        prefix = self.folder.relative_to(checkout_root(self.folder) or self.folder).as_posix()
        lines = self._paths("status", "--porcelain", "-z", "--no-renames", "-uno", "--", ".")
        return [line[3:].removeprefix(f"{prefix}/") for line in lines]

    def ignored(self, names: Iterable[str]) -> list[str]:
        """Return those of the names that git's rules ignore, whether it tracks them or not."""
        given = b"\0".join(map(os.fsencode, names))
        check = ("check-ignore", "--no-index", "--stdin", "-z")
        return self._paths(*check, given=given, allow=1) if given else []

    def diff(self) -> bytes:
        arguments = ("--no-ext-diff", "--no-color", "--relative", "--submodule=diff")
        return self.git("diff", *arguments, "HEAD") + b"\n"

    def write_stub(self, target: Path, commit: str, *, has_all_files: bool) -> None:
        """Write a small repository that stays at this commit, and borrows the checkout's objects.

        Unless the release has all of the checkout's files, it is bare: it knows no work tree.
        """
        common, branch = self.lines("rev-parse", "--git-common-dir", "--symbolic-full-name", "HEAD")
        source = (self.folder / common).resolve()
        refs = self.lines("for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
        is_detached = branch == "HEAD"
        is_sha256 = len(commit) == 64
        config = ["[core]", f"repositoryFormatVersion={is_sha256:d}", f"bare={not has_all_files}"]
        config += ["[status]", "showUntrackedFiles=no"]
        if is_sha256:
            config += ["[extensions]", "objectFormat=sha256"]
        files = {
            "HEAD": [commit if is_detached else f"ref: {branch}"],
            "packed-refs": refs if is_detached else [f"{commit} {branch}", *refs],
            "objects/info/alternates": [str(source / "objects")],
            "config": config,
        }
        if (source / "shallow").exists():
            files["shallow"] = (source / "shallow").read_text().split()
        for folder in ("refs", "objects/info"):
            (target / folder).mkdir(parents=True)
        for name, lines in files.items():
            (target / name).write_bytes(os.fsencode("".join(f"{line}\n" for line in lines)))
        if has_all_files:
            self.git(f"--git-dir={target}", "read-tree", commit)

    def lines(self, *arguments: str) -> list[str]:
        return os.fsdecode(self.git(*arguments)).splitlines()

    def _paths(self, *arguments: str, given: bytes = b"", allow: int = 0) -> list[str]:
        output = self.git(*arguments, given=given, allow=allow)
        return [os.fsdecode(path) for path in output.split(b"\0") if path]

    def own_folder(self, *, shared: bool = False) -> Path:
        """Make our folder among git's: this worktree's, or the one that all worktrees share."""
        folder = self.folder / ".git"
        if not folder.is_dir():
            folder = (
                self.folder
                / self.lines("rev-parse", "--git-common-dir" if shared else "--git-dir")[0]
            )
        (own := folder / "snaplaunch").mkdir(mode=0o700, exist_ok=True)
        return own

    def git(self, *arguments: str, given: bytes = b"", allow: int = 0) -> bytes:
        """Run git with this input, and return its output without the last newline."""
        if not shutil.which("git"):
            raise Refusal(f"{self.folder} is a git checkout, but git is not on the PATH.")
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=self.folder,
            input=given,
            capture_output=True,
            check=False,
        )
        if done.returncode not in (0, allow):
            error = os.fsdecode(done.stderr).strip()
            raise Refusal(f"`git {arguments[0]}` failed in {self.folder}:", error)
        return done.stdout.removesuffix(b"\n")
