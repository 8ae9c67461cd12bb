import os

# Triton reads this when it is first imported, which PEFT may do before a judge has had its say.
os.environ["TRITON_INTERPRET"] = "1"
