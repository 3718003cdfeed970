"""The pages on a real socket, and what a visitor reads on them."""

import contextlib
import html
import re

import httpx

from tensorblame.web.server import team_pages


@contextlib.contextmanager
def visiting(server, *hosts):
    pages = team_pages(server, "127.0.0.1:0", hosts)
    try:
        with httpx.Client(base_url=pages.url, trust_env=False, timeout=60) as visitor:
            yield visitor
    finally:
        pages.stop()


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def links_of(markup):
    return [html.unescape(each) for each in re.findall(r'<a [^>]*?href="([^"#]+)', markup)]
