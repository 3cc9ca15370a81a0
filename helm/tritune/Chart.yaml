apiVersion: v2
name: tritune
description: Finds the best config.pbtxt for a Triton model by measuring it on the hardware that will serve it
type: application
version: 0.1.0
appVersion: "0.1.0"
keywords: [triton, inference, tuning]
