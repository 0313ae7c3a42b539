#!/usr/bin/env python
"""Evaluate (--eval-only) or train a model, with Detectron2's usual arguments."""

from token_adapter.cli.train_net import main

if __name__ == "__main__":
    main()
