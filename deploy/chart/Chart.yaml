apiVersion: v2
name: surefoot
description: A proxy that skips the rechecks that a reasoning model doesn't need.
type: application
version: 0.1.0
kubeVersion: ">=1.25.0-0"
