# Bridge bidding, on the deals that ship or on those of env.deals.
defaults:
  - /schema/BridgeSettings@_here_
