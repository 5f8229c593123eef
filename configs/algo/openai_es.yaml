# @package _global_
# Evolution strategies in whole generations, with ranks and Adam.
defaults:
  - /schema/OpenAIESSettings@algo
