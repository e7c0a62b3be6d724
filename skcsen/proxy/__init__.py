"""Proxies: fast, approximate estimates of signals from their measurements."""

from skcsen.proxy._transformer import ProxyTransformer
