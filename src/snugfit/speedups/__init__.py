"""Faster ways through a stock model that give its loss and its gradients."""
