"""Loads the adapter that train.py saved, and completes a prompt: python generate.py MODEL_FOLDER"""

import sys

from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoPeftModelForCausalLM.from_pretrained(sys.argv[1])
prompt = tokenizer("Question: How many days are in 3 weeks?", return_tensors="pt")
output = model.generate(**prompt, max_new_tokens=5, do_sample=False, pad_token_id=tokenizer.eos_token_id)
print(tokenizer.decode(output[0]))
