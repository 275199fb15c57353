"""Draws a small captioned data set in each layout, with a tiny VQGAN. It needs no network."""

from pathlib import Path

from datamodules.commands.options import Parser


def parser() -> Parser:
    parser = Parser("demo", __doc__)
    parser.add_argument("folder", metavar="DIR", nargs="?", default="t2i-demo", help="a new folder")
    return parser


def main(args: list[str]) -> None:
    folder = Path(parser().parse_args(args).folder)
    from datamodules.demo import make_demo

    make_demo(folder)
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    print(f"{folder} holds {', '.join(names)}.")
