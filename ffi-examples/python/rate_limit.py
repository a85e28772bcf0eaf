"""Calls limitry's shared library through ctypes, with no compiler and no header.

Usage: rate_limit.py LIBRARY RULE KEY...

Checks one request for each KEY under RULE, and prints the decisions.
"""

import argparse
import ctypes
import sys
from ctypes import (
    POINTER,
    c_bool,
    c_char,
    c_char_p,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)

STATUS_OK = 0


class Error(ctypes.Structure):
    """limitry_error."""

    _fields_ = (("message", c_char * 256),)


class Key(ctypes.Structure):
    """limitry_key."""

    _fields_ = (("data", c_void_p), ("len", c_uint64), ("kind", c_uint32))


class Claim(ctypes.Structure):
    """limitry_claim."""

    _fields_ = (
        ("handle", c_void_p),
        ("kind", c_uint32),
        ("key", Key),
        ("tokens", c_uint64),
    )


class Decision(ctypes.Structure):
    """limitry_decision."""

    _fields_ = (
        ("remaining", c_uint64),
        ("wait_ns", c_uint64),
        ("verdict", c_uint32),
        ("allowed", c_bool),
        ("refused_by", c_uint8),
        ("source", c_uint8),
        ("has_limit", c_bool),
        ("limit", c_uint64),
        ("reset_s", c_uint32),
        ("retry_after_s", c_uint32),
        ("granted", c_uint64),
        ("reason", c_uint8),
        ("refusing_rule", c_uint8),
        ("would_refuse", c_bool),
        ("reserved", c_uint8 * 5),
    )


def load_library(path: str) -> ctypes.CDLL:
    """Loads the library at `path`, and declares the functions that `main` calls."""
    library = ctypes.CDLL(path)
    library.limitry_get_version.argtypes = ()
    library.limitry_get_version.restype = c_char_p
    library.limitry_status_text.argtypes = (c_uint32,)
    library.limitry_status_text.restype = c_char_p
    library.limitry_keyed_new.argtypes = (
        c_char_p,
        c_void_p,
        POINTER(c_void_p),
        POINTER(Error),
    )
    library.limitry_keyed_new.restype = c_uint32
    library.limitry_keyed_free.argtypes = (c_void_p,)
    library.limitry_keyed_free.restype = None
    library.limitry_key_text.argtypes = (c_char_p,)
    library.limitry_key_text.restype = Key
    library.limitry_keyed_claim.argtypes = (c_void_p, Key, c_uint64)
    library.limitry_keyed_claim.restype = Claim
    library.limitry_check.argtypes = (Claim, POINTER(Decision))
    library.limitry_check.restype = c_uint32
    return library


def check_request(library: ctypes.CDLL, limiter: c_void_p, key: bytes) -> Decision:
    """Consumes one token of `key`. The claim borrows `key` until the check returns."""
    claim = library.limitry_keyed_claim(limiter, library.limitry_key_text(key), 1)
    decision = Decision()
    status = library.limitry_check(claim, decision)
    if status != STATUS_OK:
        raise RuntimeError(library.limitry_status_text(status).decode())
    return decision


def main() -> None:
    parser = argparse.ArgumentParser(description="Checks one request for each key.")
    parser.add_argument("library", help="the path of liblimitry.so.1")
    parser.add_argument("rule", help='a rule, such as "sliding-window 2/5s"')
    parser.add_argument("keys", nargs="+", metavar="key")
    arguments = parser.parse_args()

    library = load_library(arguments.library)
    print("limitry", library.limitry_get_version().decode())

    limiter, error = c_void_p(), Error()
    status = library.limitry_keyed_new(arguments.rule.encode(), None, limiter, error)
    if status != STATUS_OK:
        sys.exit(error.message.decode())
    try:
        for key in arguments.keys:
            decision = check_request(library, limiter, key.encode())
            if decision.allowed:
                print(f"{key}: served, {decision.remaining} left")
            else:
                print(f"{key}: refused, retry in {decision.wait_ns / 1e9:.0f} s")
    finally:
        library.limitry_keyed_free(limiter)


if __name__ == "__main__":
    main()
