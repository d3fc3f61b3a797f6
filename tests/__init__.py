import os

import pytest

os.environ.update(ORT_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false")
pytest.register_assert_rewrite("tests.support")
