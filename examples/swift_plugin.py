"""Turn moepatch on in every worker of ms-swift: swift sft --external_plugins examples/swift_plugin.py ..."""

import moepatch

moepatch.apply()
