apiVersion: v2
name: pdproxy
description: A proxy for LLM engines that run prefill and decode on separate servers
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.27.0-0"
