"""One small estimator for each figure that routing learns from the engines' answers.

Each starts from a safe guess, and each can be reversed by later evidence.
"""
