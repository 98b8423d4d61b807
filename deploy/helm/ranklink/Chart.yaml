apiVersion: v2
name: ranklink
description: A daemon on each node that connects the ranks of training jobs
version: 0.1.0
appVersion: 0.1.0
