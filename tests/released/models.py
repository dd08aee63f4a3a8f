"""A user's classes. The stored model names this module, so both must stay where they are."""

from torch import nn


class Doubling(nn.GRU):
    def doubled(self, x):
        return 2 * self(x)[0]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, 2, batch_first=True, dropout=0.25, proj_size=2)
        self.gru = nn.GRU(2, 3, bidirectional=True, bias=False)
        self.own = Doubling(6, 2)
        self.lstm_cell = nn.LSTMCell(2, 3)
        self.gru_cell = nn.GRUCell(3, 4)

    def forward(self, x):
        y = self.own.doubled(self.gru(self.lstm(x)[0].transpose(0, 1))[0])
        h, c = self.lstm_cell(y[-1], self.lstm_cell(y[0]))
        return self.gru_cell(c, self.gru_cell(h))
