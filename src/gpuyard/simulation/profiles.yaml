llama-3.1-8b-h200:
  stepMs: 4.5
  sequenceMs: 0.054
  residentMs: 0.035
  prefillMs: 14
  promptMs: 15.5
  attentionMs: 0.38
  kvTokens: 945029
  kvBytes: 131072
  batchTokens: 8192
  maxSequences: 1024
llama-2-70b-4xh100:
  gpus: 4
  stepMs: 28
  sequenceMs: 0.35
  residentMs: 0.035
  promptMs: 72
  attentionMs: 5
  kvTokens: 450000
  kvBytes: 327680
  batchTokens: 8192
  maxSequences: 1024
llama-2-70b-4xa100:
  gpus: 4
  stepMs: 42.5
  sequenceMs: 0.43
  residentMs: 0.055
  promptMs: 140
  attentionMs: 15
  kvTokens: 450000
  kvBytes: 327680
  batchTokens: 2048
  maxSequences: 256
llama-3.3-70b-2xh100:
  gpus: 2
  stepMs: 18.4
  residentMs: 0.018
  promptMs: 78
  kvTokens: 470000
  kvBytes: 163840
  batchTokens: 8192
  maxSequences: 1024
triton-20ms:
  server: triton
  stepMs: 20
  maxSequences: 4
triton-50ms:
  server: triton
  stepMs: 50
  maxSequences: 1
