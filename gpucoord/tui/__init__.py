"""`gpu top`: the only home of Textual."""
