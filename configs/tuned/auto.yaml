# @package _global_
# Under <algorithm family>/, apply any.yaml, <environment family>.yaml and <that>/<env.id>.yaml.
use_tuned: true
