"""What Intel calls each PCI device id. Neither sysfs nor the drivers say."""

from typing import NamedTuple


class Product(NamedTuple):
    """A model, as Intel's device plugin names it in its node annotation."""

    name: str = ""
    architecture: str = ""
    codename: str = ""


_PLAIN, _ARC = "Intel® Graphics", "Intel® Arc™ Graphics"
_UHD, _IRIS = "Intel® UHD Graphics", "Intel® Iris® Xe Graphics"


def _arc(kind: str = "Graphics", **models: str) -> dict[str, str]:
    """Return the device ids of Arc models by their full names."""
    return {f"Intel® Arc™ {model.replace('_', ' ')} {kind}": ids for model, ids in models.items()}


# By architecture and codename, the ids of each name. Programs read these, so keep their spelling.
_GENERATIONS = {
    ("Xe3", "Panther Lake"): {
        _PLAIN: "b090 b0a0",
        **_arc("GPU", B370="b081 b083 b085 b087", B390="b080 b082 b084 b086"),
    },
    ("Xe2", "Battlemage"): _arc(
        B570="e20c", B580="e20b", Pro_B50="e212", Pro_B60="e211", Pro_B65="e222", Pro_B70="e223"
    ),
    ("Xe2", "Lunar Lake"): {_PLAIN: "6420", _ARC: "64a0"},
    ("Xe-LPG", "Arrow Lake-H"): {_PLAIN: "7d51"},
    ("Xe-LPG", "Arrow Lake-S"): {_PLAIN: "7d67"},
    ("Xe-LPG", "Arrow Lake-U"): {_PLAIN: "7d41"},
    ("Xe-LPG", "Meteor Lake"): {_PLAIN: "7d40 7d45 7dd5", _ARC: "7d55"},
    ("Xe-HPC", "Ponte Vecchio"): {
        "Intel® Data Center GPU Max 1100": "0bda",
        "Intel® Data Center GPU Max 1550": "0bd5",
    },
    ("Xe-HPG", "Alchemist"): {
        "Intel® Data Center GPU Flex 140": "56c1",
        "Intel® Data Center GPU Flex 170": "56c0",
        "Intel® Arc™ Pro A40/A50 Graphics": "56b1",
        **_arc(Pro_A30M="56b0", Pro_A60="56b3", Pro_A60M="56b2"),
        **_arc(A310="56a6", A380="56a5", A580="56a2", A750="56a1", A770="56a0"),
        **_arc(A310E="56bb", A350E="56bd", A370E="56bc", A380E="56ba"),
        **_arc(A350M="5694", A370M="5693", A530M="5697", A550M="5692"),
        **_arc(A570M="5696", A730M="5691", A770M="5690"),
    },
    ("Xe", "DG1"): {
        _IRIS: "4908",
        "Intel® Iris® Xe MAX Graphics": "4905",
        "Intel® Iris® Xe MAX 100 Graphics": "4909",
        "Intel Server GPU SG-18M": "4907",
    },
    ("Xe", "Raptor Lake-S"): {
        _UHD: "a781 a788 a789 a78a a78b",
        f"{_UHD} 710": "a783",
        f"{_UHD} 730": "a782",
        f"{_UHD} 770": "a780",
    },
    ("Xe", "Raptor Lake-P"): {_PLAIN: "a7aa a7ab", _UHD: "a721 a7a8 a7a9", _IRIS: "a7a0 a7a1"},
    ("Xe", "Raptor Lake-U"): {_PLAIN: "a7ac a7ad"},
    ("Xe", "Twin Lake"): {_PLAIN: "46d3 46d4"},
    ("Xe", "Alder Lake-S"): {
        f"{_UHD} 710": "4693",
        f"{_UHD} 730": "4682 4692",
        f"{_UHD} 770": "4680 4688 468a 468b 4690",
    },
    ("Xe", "Alder Lake-N"): {_UHD: "46d0 46d1 46d2"},
    ("Xe", "Alder Lake-P"): {
        _UHD: "4626 4628 462a 46a2 46a3 46b2 46b3 46c2 46c3",
        _IRIS: "46a0 46a1 46a6 46a8 46aa 46b0 46b1 46c0 46c1",
    },
    ("Xe", "Rocket Lake"): {
        f"{_UHD} 730": "4c8b",
        f"{_UHD} 750": "4c8a",
        f"{_UHD} P750": "4c90 4c9a",
    },
    ("Xe", "Jasper Lake"): {_UHD: "4e51 4e55 4e57 4e61 4e71"},
    ("Xe", "Elkhart Lake"): {_UHD: "4541 4551 4555 4557 4571"},
    ("Xe", "Tiger Lake"): {_UHD: "9a59 9a60 9a68 9a70 9a78", _IRIS: "9a40 9a49"},
}

PRODUCTS = {
    device_id: Product(name, *generation)
    for generation, names in _GENERATIONS.items()
    for name, ids in names.items()
    for device_id in ids.split()
}

# The names for a GPU's status and its model label, in ASCII.
MODEL_NAMES = {
    "56c0": "Intel Data Center GPU Flex 170",
    "56c1": "Intel Data Center GPU Flex 140",
    "0bda": "Intel Data Center GPU Max 1100",
    "0bd5": "Intel Data Center GPU Max 1550",
    "56a0": "Intel Arc A770 Graphics",
    "e20b": "Intel Arc B580 Graphics",
    "e212": "Intel Arc Pro B50 Graphics",
    "e211": "Intel Arc Pro B60 Graphics",
    "e223": "Intel Arc Pro B70 Graphics",
    "b080": "Intel Arc B390 GPU",
    "7d55": "Intel Arc Graphics (Meteor Lake)",
    "64a0": "Intel Arc Graphics (Lunar Lake)",
    "7d51": "Intel Graphics (Arrow Lake-H)",
    "7d67": "Intel Graphics (Arrow Lake-S)",
}
