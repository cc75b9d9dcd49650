class ModelEMA:
    step = 0

    def update(self, model):
        self.step += 1
