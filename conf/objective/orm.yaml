name: orm
