from lightning.pytorch import Trainer

import voltrl
from voltrl.settings import APPOSettings, GymSettings, PolicySettings

model = voltrl.APPO(APPOSettings(lr=1e-2), PolicySettings(encoder="own.Gated"))
data = voltrl.RolloutDataModule(GymSettings("own:Corridor", max_episode_steps=50))
trainer = Trainer(callbacks=[voltrl.Budget(total_steps=10_000)], max_epochs=-1)
trainer.fit(model, data)
trainer.save_checkpoint("corridor.ckpt")
print(voltrl.load("corridor.ckpt", trust=True).predict([0.0])[0])
