# @package _global_
use_tuned: false
