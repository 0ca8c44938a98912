"""The program of a witness on gVisor's kernel: it calls one function, and prints the answer."""

import json
import pickle
import sys


def main() -> None:
    print(json.dumps(pickle.load(sys.stdin.buffer)()))
