"""The page of `gpu report --html`. It is built as a tree of elements, so no text can become markup."""
