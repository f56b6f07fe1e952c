import inspect

import interp_audit as ia


def test_repl_shadows_no_builtin_or_standard_module(model, monkeypatch):
    namespace = {}
    monkeypatch.setattr("IPython.start_ipython", lambda argv, user_ns: namespace.update(user_ns))
    ia.repl(model)
    assert eval('eval("1+1"), inspect, patch', namespace) == (2, inspect, ia.patch)
    assert eval('ia.eval(model, "sample", n=20).n', namespace) == 20
