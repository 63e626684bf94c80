# Engines that run both prefill and decode: any OpenAI-compatible server.
unsplit:
  - http://127.0.0.1:8100
  - http://127.0.0.1:8101
