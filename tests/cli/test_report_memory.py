from harness import python


def test_a_report_imports_no_torch_which_alone_would_take_hundreds_of_megabytes():
    program = "import sys, voltrl.cli.report; print('torch' in sys.modules)"
    assert python("-c", program, fresh=True).stdout.split() == ["False"]
