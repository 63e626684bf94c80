"""Pooled HTTP/1.1 connections to engines, for the two legs."""
