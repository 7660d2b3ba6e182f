"""Which addresses are on the public internet. Listed here, since `ipaddress.is_global` varies with Python's release."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_SPECIAL = [
    ip_network(network)
    for network in (
        "0.0.0.0/8",  # this host
        "10.0.0.0/8",
        "100.64.0.0/10",  # carriers' NAT
        "127.0.0.0/8",
        "168.63.129.16/32",  # Azure's host services
        "169.254.0.0/16",  # link-local, with most clouds' metadata
        "172.16.0.0/12",
        "192.0.0.0/24",  # protocol assignments
        "192.0.2.0/24",  # documentation
        "192.88.99.0/24",  # 6to4 relays
        "192.168.0.0/16",
        "198.18.0.0/15",  # benchmarks
        "198.51.100.0/24",  # documentation
        "203.0.113.0/24",  # documentation
        "224.0.0.0/3",  # multicast, reserved and broadcast
        "2001::/23",  # protocol assignments, with Teredo
        "2001:db8::/32",  # documentation
        "2002::/16",  # 6to4
        "3fff::/20",  # documentation
    )
]
_GLOBAL_UNICAST = ip_network("2000::/3")
_STANDS_FOR_IPV4 = [ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96")]  # mapped, and NAT64
_ISATAP = (b"\x00\x00\x5e\xfe", b"\x02\x00\x5e\xfe")  # interface identifiers that tunnel to the IPv4 address after them


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        embedded = str(IPv4Address(address.packed[12:]))
        if any(address in network for network in _STANDS_FOR_IPV4):
            return is_public(embedded)
        if address not in _GLOBAL_UNICAST or (address.packed[8:12] in _ISATAP and not is_public(embedded)):
            return False
    return not any(address in network for network in _SPECIAL)
