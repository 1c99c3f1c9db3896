"""Source lines from the stack traces that exporters record."""

import pytest

from graphlab.model.scopes import find_user_frame


def format_stack_trace(*paths):
    return "\n".join(f'File "{path}", line 7, in forward\n    y = f(x)' for path in paths)


@pytest.mark.parametrize(
    "user_path", ["/project/net.py", "/project/torch/net.py", r"C:\torch\net.py"]
)
@pytest.mark.parametrize(
    "framework_path",
    [
        "/env/site-packages/torch/functional.py",
        "/usr/lib/python3/dist-packages/torch/_ops.py",
        "/src/pytorch/torch/nn/modules/conv.py",
        r"C:\env\site-packages\torch\nn\modules\conv.py",
    ],
)
def test_the_innermost_frame_outside_the_framework_is_found(user_path, framework_path):
    stack_trace = format_stack_trace("/project/main.py", user_path, framework_path)
    assert find_user_frame(stack_trace, "torch") == "net.py:7: y = f(x)"
    assert find_user_frame(format_stack_trace(framework_path), "torch") is None
