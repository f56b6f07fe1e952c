"""Forward passes through the bridge, and the hooks that apply to them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor

from interp_audit.errors import InputError
from interp_audit.hooks import user_hooks
from interp_audit.hooks.interventions import Scale
from interp_audit.hooks.tokenization_mixin import TextOrTokens, TokenizationMixin, is_text_input
from interp_audit.hooks.user_hooks import HookFunction, HookList, Selector


class ForwardMixin(TokenizationMixin):
    """The methods of `HookedTransformer` that run the model or attach hooks."""

    bridge: Any
    _envoy: Any  # nnsight's wrapper of the bridge, or None before the first trace

    def __call__(self, input: TextOrTokens, **options: Any) -> Any:
        """Run a forward pass.

        Args:
            input: A text, a list of texts, or token ids.
            **options: `prepend_bos`, and keywords for TransformerLens such as `return_type`.

        Returns:
            By default, the logits as [batch, position, d_vocab].
        """
        return self._call_with_tokens(self.bridge, input, options)

    def run_with_cache(self, input: TextOrTokens, names_filter: Any = None, **options: Any) -> Any:
        """Run a forward pass, and record activations.

        Args:
            input: A text, a list of texts, or token ids.
            names_filter: The hook points to record: a name, a glob pattern, a predicate on names,
                or a list of those. None records all.
            **options: `prepend_bos`, and keywords for TransformerLens such as `incl_bwd`.

        Returns:
            The logits and a TransformerLens `ActivationCache`.
        """
        if names_filter is not None:
            selectors = names_filter if isinstance(names_filter, list | tuple) else [names_filter]
            options["names_filter"] = [
                name
                for selector in selectors
                for name in user_hooks.select_hook_names(self.network, selector)
            ]
        return self._call_with_tokens(self.bridge.run_with_cache, input, options)

    def run_with_hooks(
        self,
        input: TextOrTokens,
        fwd_hooks: HookList = (),
        bwd_hooks: HookList = (),
        **options: Any,
    ) -> Any:
        """Run a forward pass with hooks that are removed afterwards.

        Args:
            input: A text, a list of texts, or token ids.
            fwd_hooks: Forward hooks, as `(name, function)` pairs. See `add_hook`.
            bwd_hooks: Backward hooks, likewise.
            **options: `prepend_bos`, and keywords for TransformerLens such as `return_type`.

        Returns:
            By default, the logits as [batch, position, d_vocab].
        """
        if not options.pop("reset_hooks_end", True):
            raise InputError(
                "`reset_hooks_end=False` is not supported. For persistent hooks, use add_hook."
            )
        with self.hooks(fwd_hooks, bwd_hooks):
            return self(input, **options)

    def generate(self, input: TextOrTokens, max_new_tokens: int = 10, **options: Any) -> Any:
        """Generate a continuation, with all attached hooks applied.

        Args:
            input: A text, a list of texts, or token ids.
            max_new_tokens: The maximum number of tokens to generate.
            **options: `prepend_bos`, and keywords for TransformerLens such as `do_sample`,
                `temperature` and `return_type`.

        Returns:
            The input followed by its continuation: by default text for text, and token ids for
            token ids.
        """
        if is_text_input(input) and not isinstance(input, str):
            return [self.generate(str(text), max_new_tokens, **options) for text in input]
        prepend_bos = options.get("prepend_bos")
        prompt_ids, _ = self._prepare_input(input, prepend_bos)
        length = prompt_ids.shape[1] + max_new_tokens
        if length > self.network.cfg.n_ctx:
            raise InputError(
                f"The prompt and `max_new_tokens` total {length:,} tokens, which would exceed the "
                f"context of {self.network.cfg.n_ctx:,}."
            )
        if "stop_strings" in options:
            raise InputError(
                "`stop_strings` is not supported, because the bridge has no tokenizer. Use "
                "`eos_token_id`."
            )
        return_type = options.pop("return_type", "input")
        returns_text = return_type == "str" or (return_type == "input" and isinstance(input, str))
        end_ids = sorted(self.end_ids) if self.tokenizer else []
        defaults = {"eos_token_id": end_ids or None, "stop_at_eos": bool(end_ids), "verbose": False}
        options = {**defaults, **options, "max_new_tokens": max_new_tokens}
        output = self._call_with_tokens(self.bridge.generate, input, options)
        # An output that includes a cache or logits is not decoded.
        if not returns_text or not isinstance(output, Tensor):
            return output
        if isinstance(input, str) and prepend_bos is not False:
            output = output[:, 1:]  # omit the start token
        texts = self.to_string(output)
        return texts if len(texts) > 1 else texts[0]

    def trace(self, input: TextOrTokens, **options: Any) -> Any:
        """Start an nnsight trace, inside which `model.blocks[3].output` and others are nnsight's.

        Args:
            input: A text, a list of texts, or token ids.
            **options: `prepend_bos`, and keywords for nnsight's `trace`.

        Returns:
            nnsight's tracing context manager.
        """
        if self._envoy is None:
            import nnsight  # imported lazily, because it adds `.save` to every object

            self._envoy = nnsight.NNsight(self.bridge)
        return self._call_with_tokens(self._envoy.trace, input, options)

    def hooks(
        self, fwd_hooks: HookList = (), bwd_hooks: HookList = ()
    ) -> AbstractContextManager[None]:
        """Attach hooks for the duration of a `with` block.

        Args:
            fwd_hooks: Forward hooks, as `(name, function)` pairs. See `add_hook`.
            bwd_hooks: Backward hooks, likewise.

        Returns:
            A context manager. It raises `InputError` if the model ran but a forward hook never
            fired.
        """
        return user_hooks.attach_temporary_hooks(self.network, fwd_hooks, bwd_hooks)

    def add_hook(
        self, name: Selector, hook: HookFunction, dir: str = "fwd", is_permanent: bool = False
    ) -> None:
        """Attach a hook until `reset_hooks` is called.

        Args:
            name: The hook points: a name, a glob pattern, or a predicate on names.
            hook: Called as `hook(activation, hook=hook_point)`. It may edit the activation in
                place, or return a tensor of the same shape.
            dir: "fwd" for activations, or "bwd" for gradients.
            is_permanent: Whether `reset_hooks` keeps the hook by default.
        """
        user_hooks.attach_hook(self.network, name, hook, dir, is_permanent)

    def reset_hooks(self, including_permanent: bool = False) -> None:
        """Remove the hooks from all hook points. A `Scale` stays until its `with` block ends.

        Args:
            including_permanent: Whether to remove permanent hooks too.
        """
        self.bridge.reset_hooks(including_permanent=including_permanent)

    @contextmanager
    def attached(self, *scales: Scale) -> Iterator[None]:
        """Apply `Scale` interventions to every forward pass inside a `with` block.

        Unlike other hooks, they do not slow down the engine.

        Args:
            *scales: The interventions to attach.

        Returns:
            A context manager.
        """
        with ExitStack() as stack:
            for scale in scales:
                if scale.site.head is not None or scale.log_gates.ndim > 1:
                    raise InputError(
                        "A Scale requires a site without `head`, and one-dimensional `log_gates`."
                    )
                stack.enter_context(self.network.attach_site_hook(scale.site, scale))
            yield

    def _call_with_tokens(
        self, function: Callable[..., Any], input: TextOrTokens, options: dict[str, Any]
    ) -> Any:
        """Tokenize `input`, and call `function` with the ids, any attention mask and `options`."""
        ids, mask_options = self._prepare_input(input, options.pop("prepend_bos", None))
        return function(ids, **(mask_options | options))
