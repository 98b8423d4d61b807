"""ranklink"""
