"""Whole models: conversion in memory, and checkpoints."""
