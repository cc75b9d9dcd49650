import logging
import sys


def get_logger():
    logging.basicConfig(level=logging.INFO, stream=sys.stdout, force=True)
    return logging.getLogger("ppocr")
