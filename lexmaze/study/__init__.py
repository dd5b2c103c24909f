"""The study of "A Lexical T-Maze for Active Inference", with its settings or with yours."""
