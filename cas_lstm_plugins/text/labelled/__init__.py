"""Labelled text: tables, fastText lines, sentiment trees and a folder for each class, found by their contents."""
