"""`snaplaunch note`."""

from argparse import ArgumentParser, Namespace

from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import say
from snaplaunch.report.lookup import Lookup
from snaplaunch.runs import advice


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="RUN", help="a run, a trial or a sweep")
    parser.add_argument("text", nargs="*", metavar="TEXT", help="without it, print the notes")
    parser.add_argument("--clear", action="store_true", help="remove the earlier notes")
    parser.add_argument("--experiments-dir", metavar="DIR", help="where the runs are")


def run(arguments: Namespace) -> int:
    text = " ".join(arguments.text)
    if arguments.text and not text.strip():
        raise Refusal("The note is empty. To remove notes, use --clear.")
    for entry in Lookup([arguments.name], arguments.experiments_dir).named("note"):
        advice.check_is_here(entry)  # the next fetch would replace its notes
        if arguments.clear:
            entry.notes_file.unlink(missing_ok=True)
        if text:
            entry.add_note(text)
        say(f"{entry.path.name}:", *(f"  {line}" for line in entry.notes() or ["(no notes)"]))
    return 0
