# @package _global_
# Apply <algorithm family>/<environment family>.yaml, then <environment family>/<env.id>.yaml.
use_tuned: true
